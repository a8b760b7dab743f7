workload: examples/classifier.py:Classifier
data: data/cancer.csv
targets: benign
width: 16

optimizer: adamw
lr: 1e-2
global-batch-size: 32
epochs: 20
ema: 0.9

eval-every: 4
monitor: auc:max
patience: 5
