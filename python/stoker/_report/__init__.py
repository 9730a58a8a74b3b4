"""An `Explanation` as text, and as a page."""
