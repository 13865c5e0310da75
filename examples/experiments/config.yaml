seed: 0
model: {class_path: job.Net, init_args: {hidden: 37, lr: 1e-2}}
data: {class_path: job.Data}
trainer: {max_epochs: 8}
plugins:
  accumulate: {factor: 2}
  run-record: {directory: runs/a}
  checkpoint: {directory: runs/a, monitor: val_loss, resume: true}
  csv-log: {directory: runs/a}
