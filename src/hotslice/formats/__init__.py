"""How stored codes and scales become values."""
