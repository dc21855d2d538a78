"""The APIs that the server speaks, each as a module or package."""
