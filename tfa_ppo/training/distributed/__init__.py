"""Training on several workers and devices, over `tf.distribute`. Nothing here is public."""
