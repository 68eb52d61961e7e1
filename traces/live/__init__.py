"""The formats of live figures: the snapshots that processes publish, and the stream of AWS's `neuron-monitor`."""
