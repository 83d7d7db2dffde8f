package explain

import (
	"strconv"
	"strings"
	"unicode"

	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit/internal/redact"
)

const (
	maxText = 1000
	// minSecret is the length of the shortest value that is hidden.
	minSecret = 4
)

// errorText returns an error's message, safe to show. It is empty for nil.
func (e *Explainer) errorText(pod types.UID, err error) string {
	if err == nil {
		return ""
	}
	return printable(e.withoutSecrets(pod, err.Error()))
}

// withoutSecrets is for what a runtime or a hook has said, which may quote a command or a variable.
func (e *Explainer) withoutSecrets(pod types.UID, text string) string {
	var secrets []string
	for _, value := range e.opts.Secrets(pod) {
		secrets = append(secrets, string(value))
	}
	return redact.Secrets(text, minSecret, secrets...)
}

// printable returns one short line that can't steer a terminal. Runs of spaces are
// shortened, so that a line that wraps can't pass for two.
func printable(text string) string {
	var line strings.Builder
	var last rune
	for _, r := range text {
		if line.Len() >= maxText {
			return line.String() + "…"
		}
		switch {
		case r == ' ' && last == ' ':
		case strconv.IsPrint(r) && !unicode.Is(unicode.Other_Default_Ignorable_Code_Point, r):
			line.WriteRune(r)
		default:
			line.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		}
		last = r
	}
	return line.String()
}
