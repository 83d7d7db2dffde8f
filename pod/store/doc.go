// Package store holds the node's pods: one immutable [nodekit.PodSnapshot] for
// each, shared by every package that needs it.
//
// Each part of a snapshot has one writer. A source (package pod/source) calls
// Put, SetMirror, Remove and MarkSynced. Package status calls SetStatus. Whoever
// stops the pod and cleans up after it (package pod/lifecycle) calls Forget.
//
// Readers call Get and All, and Subscribe to learn when to read again. They
// declare the methods that they need as an interface of their own.
//
// # A source of your own
//
// Name it in [New], Put the pods that it has, call [Store.MarkSynced], and go on
// with Put and Remove. Until it has synced, no pod of that source which an earlier
// agent left is taken for an orphan. Its pods are static, so package pod/source
// gives them mirrors.
//
// # Lives
//
// A pod's life lasts from its first Put to Forget. A static pod's UID comes back
// when its manifest does, perhaps while the old containers are still stopping.
// The store then holds the new life back, so readers see one life of a UID at a
// time, and the end of one before the start of the next.
package store
