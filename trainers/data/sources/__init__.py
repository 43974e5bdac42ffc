"""Where rows come from: files, the hub or the embedded task."""
