"""What the bridge's compiler would do with a graph. Each rule reads the ops that `trace` lists, once for each graph."""
