"""Build the data of the report's charts, which templates/charts.html renders as inline SVG."""
