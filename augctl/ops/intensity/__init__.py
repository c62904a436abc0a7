"""Operations that change the intensities of a channel, and leave the label unchanged."""
