"""Stands in for /dev/nvidia*, and for the engines that read pushbuffers and QMDs."""
