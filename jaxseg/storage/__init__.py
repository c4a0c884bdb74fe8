"""The only code that knows what run folders, models and checkpoints hold, in any release."""
