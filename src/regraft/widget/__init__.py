"""The widget: its messages, what it shows, and the built bundle."""
