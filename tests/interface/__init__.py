"""The public interface, held to what was released."""
