# Each entry is a Lightning callback, built from its _target_. Checkpoints, progress and EMA need none.
{}
