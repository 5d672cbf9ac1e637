"""The extension, the plans and buffers of its calls, and the modes that torch may be in."""
