"""The stored forms of reports, and how to find and read them."""
