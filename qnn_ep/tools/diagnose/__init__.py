"""`explain`, `compare`, `profile` and `report`."""
