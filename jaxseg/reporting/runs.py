"""Opening a finished run, for a comparison of your own."""

from jaxseg.storage.runs import Run

load_run = Run.load
