"""What goes wrong in a model, and which tensors cause it. Rules read this; it reads no rule."""
