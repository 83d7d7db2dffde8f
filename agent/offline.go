package agent

import (
	"fmt"

	"github.com/spf13/pflag"

	"github.com/nodekit/nodekit/pod/offline"
)

// addOfflineFlags returns a function to call once the flags are parsed. It reads the key file.
func addOfflineFlags(flags *pflag.FlagSet, opts *Options) (readKey func() error) {
	flags.BoolVar(&opts.OfflineRecovery, "offline-recovery", opts.OfflineRecovery,
		"keep pods and their Secrets on disk, and run them after a reboot without the API server")
	keyFile := flags.String("offline-recovery-key-file", "",
		"a `file` of at least 32 random bytes or characters, with which to encrypt what --offline-recovery keeps")
	return func() (err error) {
		if !opts.OfflineRecovery || *keyFile == "" {
			return nil
		}
		if opts.OfflineCipher, err = offline.ReadKeyFile(*keyFile); err != nil {
			return fmt.Errorf("--offline-recovery-key-file: %w", err)
		}
		return nil
	}
}
