"""One command on several processes, and one batch in several parts."""
