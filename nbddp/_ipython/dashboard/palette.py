"""Colours that stand out from both a light and a dark page."""

BLUE, GREEN, AMBER, RED, GREY = "#2f81f7", "#2da44e", "#d9822b", "#e5534b", "#8b949e"
TRACK = "rgba(128,128,128,0.25)"
