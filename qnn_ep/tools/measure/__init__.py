"""Running a model on an engine, and measuring its accuracy and its cycles."""
