// nodekit, and all that it requires, comes from ../with-checkout.
module example.com/provider

go 1.26.0

require github.com/virtual-kubelet/virtual-kubelet v1.14.1

require github.com/pkg/errors v0.9.1 // indirect
