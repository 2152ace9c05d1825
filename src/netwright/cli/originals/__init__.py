"""The command lines of Caffe, Darknet and SINGA."""
