"""Select experts from an assignment, within a budget and the router's constraints."""
