"""STANet: group ICA, multi-scale convolution, SMOTE and a Fourier GRU."""
