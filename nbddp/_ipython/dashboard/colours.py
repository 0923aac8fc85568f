"""Colours that stand out from both a light and a dark page."""

BLUE, GREEN, AMBER, RED, GREY = "#2f81f7", "#2da44e", "#d9822b", "#e5534b", "#8b949e"
# For the curves of several runs. Red is kept for trouble.
OF_RUNS = (BLUE, AMBER, "#a371f7", GREEN, "#db61a2", "#1fa8b8", "#a89a1c", GREY)
