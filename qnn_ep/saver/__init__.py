"""Record QNN calls, render them as C, replay them and reduce them. Private: see docs/saver.md."""
