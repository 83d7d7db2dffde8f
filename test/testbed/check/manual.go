package check

import (
	"os"
	"strings"
	"testing"
)

// Generated fails the test unless a page of the manual ends with text, after a marker that
// names the command to regenerate it. With update, it rewrites that part instead.
func Generated(t testing.TB, path, command, text string, update bool) {
	t.Helper()
	marker := "<!-- The rest is generated: " + command + " -->\n"
	current, err := os.ReadFile(path)
	Must(t, err)
	written, _, _ := strings.Cut(string(current), marker)
	if want := written + marker + text; update {
		Must(t, os.WriteFile(path, []byte(want), 0o644))
	} else if string(current) != want {
		t.Errorf("%s is stale; run %s", path, command)
	}
}
