"""HTTP plumbing for the frontend: keys, bodies, connections, replies, streams and the page."""
