// Package config reads the kubelet's configuration: its flags, its
// KubeletConfiguration (v1beta1) file and its drop-in directory. What a kubelet
// runs with, an agent built on this package runs with too.
//
//	flags := config.AddFlags(pflag.CommandLine)
//	pflag.Parse()
//	cfg, warnings, err := flags.Load()
//
// A program that has its settings as values calls [New] instead.
//
// The [Config] is defaulted, validated and parsed, so its user only hands
// values on to components.
//
// # Precedence
//
// Flags beat drop-ins, which beat the main file, which beats the defaults.
// Drop-ins are JSON merge patches, applied in lexical order: maps merge, lists
// replace, null restores the default, an explicit false or 0 counts, and a field
// that a drop-in doesn't name never changes. In files, "0s", "" and 0 mean the
// default wherever they do for the kubelet.
//
// The defaults are the same with and without a file, and a warning names each that
// the kubelet would weaken. Given no file, it lets anyone use its API, opens a
// read-only port and evicts nothing. Only with a main file do a drop-in's eviction
// thresholds join the default ones.
//
// # What is reported
//
// [Flags.Load] fails with every mistake at once, each with its file and field.
// It warns of unknown keys and feature gates, and proposes the near match. One
// more warning lists the settings that nodekit's packages don't act on. If
// ignoring a setting would weaken security, it is an error instead. Files over
// 1 MiB are refused. [Flags.Check] returns the same, sorted by how much it matters.
//
// A [Vendor] adds a distribution's own feature gates and node labels.
//
// docs/configuration.md lists every field, flag and gate.
package config
