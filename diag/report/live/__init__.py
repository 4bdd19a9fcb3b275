"""The panel that shows a recording while it runs."""
