"""Accuracy at a FLOP budget on Fashion-MNIST, against three other ways to get there."""
