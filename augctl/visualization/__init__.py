"""Contact sheets and the HTML report. `planes` plots the images of both."""
