"""Logged metrics as charts. Importing this imports NumPy, so that waits until there is one to draw.

They are SVG and CSS with no script, so they work alike in a widget, in a saved notebook and in an export. A chart has a
drawing for each scale and range, and the controls only choose which one shows. A sanitiser removes the SVG, the CSS and
with them the controls. It leaves an image of the default drawing, and the values as the browser's own tooltips.

    layout   which charts there are, in which groups; the controls and the legend
    chart    one metric: its title, its drawings and its values on hover
    drawing  one drawing, as SVG
    axes     scales, ranges and ticks
    trends   smoothing, and telling spikes from the rest
"""
