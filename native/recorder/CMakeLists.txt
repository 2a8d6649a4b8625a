# The recorder: a QNN backend library that writes each call down and forwards it.
