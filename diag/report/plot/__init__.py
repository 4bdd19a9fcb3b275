"""The timeline as a matplotlib figure: `figure` lays out the panels that each view's module gives it."""
