seed: 3
model:
  class_path: job.Net
  init_args:
    hidden: 37
    lr: 0.01
    label: ''
    act:
data:
  class_path: job.Data
  init_args:
    batch_size: 4
trainer:
  max_epochs: 2
  max_steps:
  validate_every:
  limit_train_batches:
  limit_val_batches:
  fast_dev_run: false
  device: auto
  autoload: true
plugins:
  run-record:
    directory: runs/a
    hyperparameters:
  checkpoint:
    directory: runs/a
    every_steps:
    every_seconds:
    monitor:
    mode: min
    keep: 2
    resume: false
    overwrite: false
    background: false
    replay_workers: true
    new_schedule: false
    requeue: false
    frozen: true
    load_best: false
