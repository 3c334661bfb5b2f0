"""Results for people to read: the HTML report, and the generated parts of the docs."""
