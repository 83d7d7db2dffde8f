package image

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// dockerAuths is a whole .dockercfg, or the "auths" of a config.json.
type dockerAuths map[string]struct {
	Username      string `json:"username"`
	Password      string `json:"password"`
	Email         string `json:"email"`
	Auth          string `json:"auth"` // base64 of username:password
	IdentityToken string `json:"identitytoken"`
	RegistryToken string `json:"registrytoken"`
}

// parseDockerConfig reads a config.json or, if legacy, a .dockercfg. It returns the
// sound entries beside an error for the others. The error quotes no secret.
func parseDockerConfig(data []byte, legacy bool) (keyring, error) {
	var config struct {
		Auths dockerAuths `json:"auths"`
	}
	var err error
	if legacy {
		err = decodeDockerJSON(data, &config.Auths)
	} else {
		err = decodeDockerJSON(data, &config)
	}
	if err != nil {
		return nil, err
	}
	var ring keyring
	for _, key := range slices.Sorted(maps.Keys(config.Auths)) {
		entry := config.Auths[key]
		c := credential{
			username: entry.Username, password: entry.Password, email: entry.Email,
			identityToken: entry.IdentityToken, registryToken: entry.RegistryToken,
		}
		if entry.Auth != "" {
			decoded, decodeErr := base64.RawStdEncoding.DecodeString(strings.TrimRight(entry.Auth, "=\r\n "))
			var found bool
			if c.username, c.password, found = strings.Cut(string(decoded), ":"); decodeErr != nil || !found {
				err = errors.Join(err, fmt.Errorf("the auth of %q is not the base64 of username:password", key))
				continue
			}
		}
		if c.identityToken != "" && c.password == "" {
			c.username = "" // It is a placeholder, and containerd would prefer it to the token.
		}
		if c.shown() != (credential{}) {
			ring = append(ring, keyringEntry{parseKey(key), c})
		}
	}
	return ring, err
}

// decodeDockerJSON allows a byte-order mark. Its error quotes no secret.
func decodeDockerJSON(data []byte, into any) error {
	if err := json.Unmarshal(bytes.TrimPrefix(data, []byte("\uFEFF")), into); err != nil {
		return discreetJSONError(err)
	}
	return nil
}

// discreetJSONError says where a secret document is wrong, but not what is there.
func discreetJSONError(err error) error {
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return fmt.Errorf("invalid JSON at byte %d", syntax.Offset)
	}
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return fmt.Errorf("field %q has the wrong type, at byte %d", mismatch.Field, mismatch.Offset)
	}
	return errors.New("a field has an invalid value")
}
