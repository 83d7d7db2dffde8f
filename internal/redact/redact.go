// Package redact keeps secrets out of settings that are shown, and out of what other programs have said.
package redact

import (
	"encoding/json"
	"iter"
	"strconv"
	"strings"
)

const (
	// maxSearched bounds the work, since a pod may choose both a text and its secrets.
	maxSearched = 4 << 10
	// minPiece is the length below which a piece of a secret may be an ordinary word.
	minPiece = 8
)

// Message cuts the values out of a message, and makes it fit for an event.
func Message(message string, confidential []string) string {
	message = Secrets(message, 1, confidential...)
	const maxLength = 1024
	if len(message) > maxLength {
		message = message[:maxLength] + "..."
	}
	return strings.ToValidUTF8(message, "")
}

// Secrets replaces each run of a text that secrets cover, and cuts the text after 4 KiB.
//
// It passes over secrets of less than minLength bytes. A short one is more likely to match
// by chance than to have been echoed, and hiding it would then give it away.
func Secrets(text string, minLength int, secrets ...string) string {
	hidden := make([]bool, min(len(text), maxSearched))
	for _, secret := range secrets {
		// Files often give a secret a final newline, which programs trim or escape.
		secret = strings.TrimSpace(secret)
		if secret == "" || len(secret) < minLength {
			continue
		}
		for form := range formsOf(secret) {
			cover(hidden, text, form)
		}
	}

	var shown strings.Builder
	for i, isHidden := range hidden {
		if !isHidden {
			shown.WriteByte(text[i])
		} else if i == 0 || !hidden[i-1] {
			shown.WriteString("[" + Mark + "]")
		}
	}
	if len(text) > len(hidden) {
		shown.WriteString("...")
	}
	return shown.String()
}

// formsOf yields the ways in which a program may quote a secret. For those that can't be
// foreseen, it adds the pieces that any quoting leaves alone.
func formsOf(secret string) iter.Seq[string] {
	quoted := strconv.Quote(secret)
	encoded, _ := json.Marshal(secret) // Strings always encode.
	return func(yield func(string) bool) {
		for _, form := range []string{secret, quoted[1 : len(quoted)-1], string(encoded[1 : len(encoded)-1])} {
			if !yield(form) {
				return
			}
		}
		for piece := range strings.FieldsFuncSeq(secret, needsQuoting) {
			if len(piece) >= minPiece && !yield(piece) {
				return
			}
		}
	}
}

func needsQuoting(r rune) bool { return r == '"' || r == '\\' || !strconv.IsPrint(r) }

// cover marks the bytes of a text's start that belong to a form, even one that ends later.
func cover(hidden []bool, text, form string) {
	text = text[:min(len(text), len(hidden)+len(form))]
	for from := 0; from < len(hidden); from += len(form) {
		offset := strings.Index(text[from:], form)
		if offset < 0 {
			return
		}
		from += offset
		for i := from; i < min(from+len(form), len(hidden)); i++ {
			hidden[i] = true
		}
	}
}
