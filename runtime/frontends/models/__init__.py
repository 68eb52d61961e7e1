"""Turn each form of MODEL into a module and its example inputs."""
