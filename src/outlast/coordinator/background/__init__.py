"""Work on users' files and other slow work. It runs on threads or in processes, so that it cannot hold up the loop."""
