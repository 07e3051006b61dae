"""Everything that touches Lightning's private parts."""
