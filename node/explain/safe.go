package explain

import (
	"bytes"
	"strconv"
	"strings"
	"unicode"

	"k8s.io/apimachinery/pkg/types"
)

const (
	maxText = 1000
	// Shorter values and pieces occur in ordinary words, so hiding them would give them away.
	minSecret, minSecretPiece = 4, 8
)

// errorText returns an error's message, safe to show. It is empty for nil.
func (e *Explainer) errorText(pod types.UID, err error) string {
	if err == nil {
		return ""
	}
	return printable(hideSecrets(err.Error(), e.opts.Secrets(pod)))
}

// hideSecrets replaces each run of text that is covered by secrets. A runtime's error may
// quote a command or a variable, so the pieces of a value that quoting leaves alone count too.
func hideSecrets(text string, secrets [][]byte) string {
	raw := []byte(text)
	hidden := make([]bool, len(raw))
	hide := func(secret []byte, atLeast int) {
		for from := 0; len(secret) >= atLeast; from++ {
			offset := bytes.Index(raw[from:], secret)
			if offset < 0 {
				return
			}
			from += offset
			for i := range secret {
				hidden[from+i] = true
			}
		}
	}
	for _, secret := range secrets {
		secret = bytes.TrimSpace(secret)
		hide(secret, minSecret)
		if len(secret) >= minSecret && len(secret) <= len(raw) {
			quoted := strconv.AppendQuote(nil, string(secret))
			hide(quoted[1:len(quoted)-1], minSecret)
		}
		for piece := range bytes.FieldsFuncSeq(secret, needsQuoting) {
			hide(piece, minSecretPiece)
		}
	}

	var shown strings.Builder
	for i, b := range raw {
		if !hidden[i] {
			shown.WriteByte(b)
		} else if i == 0 || !hidden[i-1] {
			shown.WriteString("[secret]")
		}
	}
	return shown.String()
}

func needsQuoting(r rune) bool { return r == '"' || r == '\\' || !strconv.IsPrint(r) }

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
