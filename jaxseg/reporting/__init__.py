"""From finished run folders to tables, figures and one HTML page."""
