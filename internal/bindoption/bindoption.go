// Package bindoption converts between a mount's fields and the words for them, which a
// pod's bindMountOptions and CRI share.
package bindoption

import (
	"slices"

	"github.com/nodekit/nodekit"
)

type option struct {
	word  string
	field *bool
}

func optionsOf(m *nodekit.Mount) []option {
	return []option{{"nodev", &m.NoDev}, {"noexec", &m.NoExec}, {"nosuid", &m.NoSUID}}
}

// IsKnown reports whether a mount has a field for the word.
func IsKnown(word string) bool {
	return slices.ContainsFunc(optionsOf(&nodekit.Mount{}), func(o option) bool { return o.word == word })
}

// Set sets the fields that the words name, and ignores other words.
func Set(m *nodekit.Mount, words []string) {
	for _, o := range optionsOf(m) {
		if slices.Contains(words, o.word) {
			*o.field = true
		}
	}
}

// Words returns those of the fields that are set.
func Words(m nodekit.Mount) (words []string) {
	for _, o := range optionsOf(&m) {
		if *o.field {
			words = append(words, o.word)
		}
	}
	return words
}
