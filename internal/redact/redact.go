// Package redact keeps secrets out of settings that are shown, and out of what other programs have said.
package redact

import (
	"cmp"
	"encoding/json"
	"slices"
	"strconv"
	"strings"
)

// Message cuts the values out of a message, and makes it fit for an event.
func Message(message string, confidential []string) string {
	var forms []string
	for _, value := range confidential {
		// Files often give a secret a final newline, which programs trim or escape.
		if value = strings.TrimSpace(value); value != "" {
			quoted := strconv.Quote(value)
			encoded, _ := json.Marshal(value) // Strings always encode.
			forms = append(forms, value, quoted[1:len(quoted)-1], string(encoded[1:len(encoded)-1]))
		}
	}
	// One value may begin with another.
	slices.SortFunc(forms, func(a, b string) int { return cmp.Compare(len(b), len(a)) })
	var pairs []string
	for _, form := range forms {
		pairs = append(pairs, form, "[redacted]")
	}
	message = strings.NewReplacer(pairs...).Replace(message)

	const maxLength = 1024
	if len(message) > maxLength {
		message = message[:maxLength] + "..."
	}
	return strings.ToValidUTF8(message, "")
}
