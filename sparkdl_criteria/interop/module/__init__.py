"""A PyTorch module as a layer. `layer` has the public class, and imports the modules that need PyTorch on use."""
