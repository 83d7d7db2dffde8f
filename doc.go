// Package nodekit holds the few types that nodekit's packages share. The
// packages are the kubelet's work, cut so that each can be imported alone;
// examples/nodeagent wires all of them into a full Kubernetes node.
//
// # How a pod flows
//
//	API server, manifests → source → store → lifecycle ⇄ criruntime ⇄ containerd, CRI-O
//	                                 │   ↑      │  ├⇄ prober
//	     local watchers ← podwatch ←─┘   │      │  └⇄ hooks
//	                   API server ← status ←────┘
//
// A [PodSnapshot] is what is wanted of a pod. A [PodState] is what a runtime
// observes of it, and [Verdicts] are what its probes found. From those three,
// package pod/lifecycle decides what to do next and package status decides
// what to report.
//
// # Hooks
//
// Everything else that a pod needs (admission, images, volumes, environment,
// cgroups) is a [Hook], and so is whatever a vendor adds. A hook implements the
// small interfaces for the steps that it cares about.
//
// # Ownership
//
// Pods, statuses and states are shared, never copied. Once such a value has
// been passed to or received from a nodekit package, nobody may change it,
// unless the method's comment says otherwise.
package nodekit
