"""From labels and maps to objects, and from an audit of objects to decisions and counts. All on arrays."""
