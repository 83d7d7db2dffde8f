// Package expand replaces $(NAME) references as Kubernetes does in commands,
// arguments, variables and subPathExpr.
package expand

import (
	"errors"
	"strings"
)

// Limit is the most bytes that a result may have. It is more than Linux lets a
// process start with, and stops references that double a value at every step.
const Limit = 8 << 20

// ErrTooLarge says that a result would exceed [Limit].
var ErrTooLarge = errors.New("expands to more than 8 MiB")

// String replaces each $(NAME) that lookup knows, and each $$ with $. All else
// stays as it is, and what is inserted is not expanded again.
func String(text string, lookup func(name string) (value string, ok bool)) (string, error) {
	if len(text) <= Limit && !strings.Contains(text, "$") {
		return text, nil
	}
	var out strings.Builder
	lastClose := strings.LastIndexByte(text, ')')
	for i := 0; i < len(text); {
		piece, rest := text[i:i+1], text[i:]
		switch {
		case strings.HasPrefix(rest, "$$"):
			i += 2
		case strings.HasPrefix(rest, "$(") && i < lastClose:
			piece = rest[:strings.IndexByte(rest, ')')+1]
			i += len(piece)
			if value, ok := lookup(piece[2 : len(piece)-1]); ok {
				piece = value
			}
		default:
			i++
		}
		if out.Len()+len(piece) > Limit {
			return "", ErrTooLarge
		}
		out.WriteString(piece)
	}
	return out.String(), nil
}
